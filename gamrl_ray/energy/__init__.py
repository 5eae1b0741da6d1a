"""Features, energies, the fit of λ, and estimates by importance and rejection sampling."""
