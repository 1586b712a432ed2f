"""A small operator that treats Clusters and plugins as CloudNativePG 1.30 does."""
