"""Keeps an output safe until it is complete: the ledger, with its lease, fence and publishing."""
