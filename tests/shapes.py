"""The checker with which tests enforce the decoder's jaxtyping annotations."""

from beartype import BeartypeConf, beartype

check = beartype(conf=BeartypeConf(is_pep484_tower=True))  # an int is a float, as for pyright
