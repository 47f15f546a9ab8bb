"""Conjugate posteriors, their Student-t, and the mixtures that Sinkhorn-EM fits."""
