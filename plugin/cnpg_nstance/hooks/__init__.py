"""The CNPG-I services and their listeners."""
