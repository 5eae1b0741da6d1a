"""Pretrained language models as priors, and the policies on them.

transformers is imported only when a model is loaded, since it is an extra.
"""
