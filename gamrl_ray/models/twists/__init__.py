"""Twisted policies: a frozen prior times look-aheads, which weigh what is still to come."""
