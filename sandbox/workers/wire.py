"""What a worker sends: a header, then that many bytes of MessagePack.

Requests are pickles, as a worker trusts its gateway. Replies never are.
"""

import struct
from enum import IntEnum

#: The status, and the size of what follows.
HEADER = struct.Struct(">BQ")
MAX_MESSAGE_CHARS = 1000


class Status(IntEnum):
    #: The function's result. A worker's first is its `Protections`.
    RETURNED = 0
    #: The code and message of a ToolError.
    REFUSED = 1
    #: The message of any other exception.
    FAILED = 2
    OUT_OF_MEMORY = 3
