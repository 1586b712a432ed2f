"""Pure knowledge of CloudNativePG: its objects, our parameters and the pod patch."""
