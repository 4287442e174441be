"""What a user runs. `__init__.pyi` lists what is public.

Names load on first use, so that `headwise --help` does not import JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
