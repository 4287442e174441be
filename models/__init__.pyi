from .errors import HeadwiseError as HeadwiseError
