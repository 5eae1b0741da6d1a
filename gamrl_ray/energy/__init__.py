"""Energies P(x): the GAM and the fit of its λ, the true motif process, and users' own."""
