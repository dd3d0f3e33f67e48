"""POINT as pure functions of arrays, from its trunks to its classifier."""
