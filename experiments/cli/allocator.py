from ..runs.allocator import collect_garbage_rarely as collect_garbage_rarely
from ..runs.allocator import keep_freed_memory as keep_freed_memory
