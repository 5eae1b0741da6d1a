"""Average reward in finite Markov decision processes."""
