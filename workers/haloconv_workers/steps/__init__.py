"""The operations that a program chains."""
