"""The CPU kernel of the small LSTMs. It is compiled by numba, which only a CPU run imports."""
