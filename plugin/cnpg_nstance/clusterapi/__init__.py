"""The Cluster API mode, which stands in for the stock Nstance operator."""
