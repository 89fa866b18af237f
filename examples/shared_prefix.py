"""Decode a batch whose requests share a long prompt, and read that prompt only once."""

import torch

import tilewise

device = "cuda" if torch.cuda.is_available() else "cpu"
batch, heads, key_heads, dim, prefix_tokens, capacity = 16, 8, 2, 128, 2048, 128


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


prefix_k, prefix_v = randn(2, 1, prefix_tokens, key_heads, dim)
own_k, own_v = randn(2, batch, capacity, key_heads, dim)
lengths = torch.randint(1, capacity, (batch,), device=device)
q = randn(batch, 1, heads, dim)

# To the prefix, the whole batch is one sequence of queries.
shared, shared_lse = tilewise.attention(q.transpose(0, 1), prefix_k, prefix_v, return_lse=True)
own, own_lse = tilewise.attention(q, own_k, own_v, seqused_k=lengths, return_lse=True)
out, _ = tilewise.merge([shared.transpose(0, 1), own], [shared_lse.transpose(0, 2), own_lse])

# The same, with a copy of the prefix in front of every request.
k = torch.cat((prefix_k.expand(batch, -1, -1, -1), own_k), 1)
v = torch.cat((prefix_v.expand(batch, -1, -1, -1), own_v), 1)
expected = tilewise.attention(q, k, v, seqused_k=prefix_tokens + lengths)
torch.testing.assert_close(out, expected, atol=2e-3, rtol=2e-2)

keys_read = int(lengths.sum()) + prefix_tokens
print(f"Read {keys_read} keys instead of {keys_read + (batch - 1) * prefix_tokens}.")
