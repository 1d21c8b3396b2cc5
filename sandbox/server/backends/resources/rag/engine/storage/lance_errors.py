"""The kinds of LanceDB's errors, which it tells apart only by their wording."""


def is_missing(error: BaseException) -> bool:
    """Whether a table could not be opened or read because it isn't there."""
    return "was not found" in str(error) or "Not found" in str(error)


def is_lost_race(error: BaseException) -> bool:
    """Whether another writer made the same table or index first."""
    return "already exists" in str(error) or "conflict" in str(error)


def is_io_failure(error: BaseException) -> bool:
    """Whether the disk is full or the store is out of reach."""
    return isinstance(error, OSError) or "LanceError(IO)" in str(error)
