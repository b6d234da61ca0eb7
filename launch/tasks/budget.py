"""How many examples a head is given at once, so that scoring and predicting stay inside `infer.memory`."""

from launch.tasks.target import Target

_LEAST_SHARE = 1 << 21  # Smaller pieces save nothing beside what a process takes to start.
_BYTES_PER_OUTPUT = 48  # a logit and its probability, with their copies on the way to a Parquet file
_BYTES_PER_PAIR_VALUE = 32
_MOST_PAIR_VALUES = 1 << 22  # Larger tiles are no faster.
_OUTPUTS_AT_ONCE = 1 << 18
_MOST_PREDICTED_OUTPUTS = 1 << 21  # Larger pieces are no faster.

PARQUET_PAGES = {"write_batch_size": 1 << 16, "data_page_size": 1 << 18}
"""With pages that stay in the cache, Arrow writes long rows of floats a fifth faster."""


def share_memory(memory: int, num_shares: int) -> int:
    """Returns the bytes of one of several equal shares of a host's budget."""
    return max(_LEAST_SHARE, memory // num_shares)


def estimate_prediction_bytes(head: object, target: Target) -> int:
    """Returns what one example costs from its embeddings to its row of predictions."""
    decoder_values = getattr(getattr(head, "decoder", None), "cost", 0)
    return _BYTES_PER_OUTPUT * target.width + 8 * decoder_values


def count_examples_at_once(memory: int, example_bytes: int, target: Target) -> int:
    """Returns how many examples to score or predict at a time in `memory`, if each takes `example_bytes`."""
    return max(1, min(memory // example_bytes, _MOST_PREDICTED_OUTPUTS // target.width))


def count_pair_values(memory: int, local_ranks: int) -> int:
    """Returns how many values a decoder may hold at once, while it sets edges against their candidates."""
    return min(_MOST_PAIR_VALUES, share_memory(memory, 4 * local_ranks) // _BYTES_PER_PAIR_VALUE)


def slice_rows(count: int, width: int) -> list[slice]:
    """Cuts `count` rows of outputs into one or more slices, whose float64 temporaries take a few megabytes.

    The slices do not follow the budget, so neither does the rounding of what is fitted to their sums.
    """
    size = max(1, _OUTPUTS_AT_ONCE // width)
    return [slice(start, start + size) for start in range(0, max(1, count), size)]
