"""Features φ(x) of whole sequences: their specs, and the patterns behind them."""
