"""Bytes to one polars event table. Knows line formats, and nothing about ownership."""
