"""Signals reach Python during a long CPU call."""

from checks import run_python


def test_ctrl_c_ends_a_long_call_and_the_next_one_works():
    """Left alone, the call would take hours: far beyond run_python's timeout."""
    run_python("""
        import os, signal, threading
        import numpy as np
        import tilewise

        signal.signal(signal.SIGINT, signal.default_int_handler)
        row = np.ones((1, 1, 1, 16), np.float32)
        q = np.ones((1, 1 << 18, 1, 16), np.float32)
        k = np.lib.stride_tricks.as_strided(row, (1, 1 << 28, 1, 16), (0, 0, 0, 4))
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            tilewise.attention(q, k, k)
            raise SystemExit("the call ran to its end")
        except KeyboardInterrupt:
            assert (tilewise.attention(row, row, row) == row).all()
    """)
