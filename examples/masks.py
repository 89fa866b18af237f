"""Three masks written as functions, each with a picture of the blocks that attention visits."""

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from tilewise.torch import flex_attention

device = "cuda" if torch.cuda.is_available() else "cpu"
HEIGHT, WIDTH, RADIUS = 32, 64, 3
TOKENS, PREFIX = HEIGHT * WIDTH, 600

document = torch.repeat_interleave(torch.tensor([700, 150, 898, 300])).to(device)


def causal_documents(b, h, q_idx, kv_idx):
    """Documents are packed in one row, and each sees only its own past."""
    return (document[q_idx] == document[kv_idx]) & (kv_idx <= q_idx)


def prefix_lm(b, h, q_idx, kv_idx):
    """The prompt is seen whole, and the rest causally."""
    return (kv_idx < PREFIX) | (kv_idx <= q_idx)


def neighbourhood_2d(b, h, q_idx, kv_idx):
    """Tokens are an image's pixels, row by row, and each sees the square around it."""
    rows_apart = (q_idx // WIDTH - kv_idx // WIDTH).abs()
    columns_apart = (q_idx % WIDTH - kv_idx % WIDTH).abs()
    return (rows_apart <= RADIUS) & (columns_apart <= RADIUS)


def picture(blocks: BlockMask) -> str:
    kept = blocks.to_dense()[0, 0]
    partial = BlockMask.from_kv_blocks(blocks.kv_num_blocks, blocks.kv_indices).to_dense()[0, 0]
    shades = ("· ", "██", "░░")
    return "\n".join("".join(shades[x] for x in row) for row in (kept + partial).tolist())


q, k, v = torch.randn(3, 1, 2, TOKENS, 64, device=device, dtype=torch.bfloat16)
index = torch.arange(TOKENS, device=device)
print("Queries run down and keys across.  ██ full   ░░ masked score by score   · skipped")
for mask_mod in (causal_documents, prefix_lm, neighbourhood_2d):
    blocks = create_block_mask(mask_mod, None, None, TOKENS, TOKENS, device=device)
    out = flex_attention(q, k, v, block_mask=blocks)

    scores = q.float() @ k.float().mT / 8
    scores = scores.masked_fill(~mask_mod(0, 0, index[:, None], index), -torch.inf)
    torch.testing.assert_close(out.float(), scores.softmax(-1) @ v.float(), atol=2e-2, rtol=2e-2)
    print(f"\n{mask_mod.__name__}: {blocks.sparsity():.0f}% of the blocks are skipped")
    print(picture(blocks))
