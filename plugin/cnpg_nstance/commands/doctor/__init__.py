"""`doctor`: `reading` and `probing` gather facts and change nothing; the other modules only judge them."""
