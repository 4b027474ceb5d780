"""Stores, which hold objects under keys: folders, zip files, buckets and web servers."""
