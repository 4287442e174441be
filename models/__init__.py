"""One decoder, assembled from a frozen config. `__init__.pyi` lists what is public.

Names load on first use, so that the command line can check its input before JAX starts.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
