"""One line for each move and loss: how it is stored, and how it is worked out."""
