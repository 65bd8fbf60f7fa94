"""Writes statements as C++ that suits any device."""
