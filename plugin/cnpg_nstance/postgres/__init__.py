"""The PostgresMachine controller."""
