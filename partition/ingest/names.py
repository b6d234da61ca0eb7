"""What the name of a column or of a file suggests."""

import re
from functools import lru_cache

from partition.ingest.tables import fold_name

ENDS = tuple(
    (src + ending, dst + ending)
    for ending in ("", "_id", "id", "_node")
    for src, dst in (("src", "dst"), ("source", "target"), ("from", "to"), ("head", "tail"))
)
"""The usual names of an edge's ends."""
LABEL_NAMES = ("label", "labels", "class", "target", "y", "category")
SPLIT_WORDS = {"train": 1, "training": 1, "val": 2, "valid": 2, "validation": 2, "dev": 2, "test": 3, "testing": 3}

_ID_WORDS = {"id", "ids", "uuid", "guid", "idx", "key", "ref", "node"}
_NOT_IDS = re.compile(r"(paid|valid|grid|brid|quid|solid|acid|fluid|rapid|humid|lipid|covid|oid|bid|said|amid)$")
_DIRECTIONS = {"src", "dst", "source", "target", "from", "to", "head", "tail", "start", "end", "a", "b", "u", "v"}
_ROLES = re.compile(
    r"(friend|follow|parent|child|cit(ing|ed)|sender|receiver|recipient|neighbo|pay(er|ee)|call(er|ee)|manager|other"
    r"|origin|dest|left|right|trust|rat(er|ee)|first|second|related|similar)"
)
_PEOPLE = {"user", "customer", "client", "member", "buyer", "viewer", "reader", "author", "student", "patient"}
_THINGS = {"item", "product", "movie", "film", "book", "song", "track", "artist", "game", "article", "paper", "video"}
_THINGS |= {"business", "merchant", "course", "post", "recipe", "venue", "tag", "drug"}


def split_words(name: str) -> list[str]:
    """Returns the words of `driverId`, `driver_id` or `Driver ID 2`, in lower case and without numbers."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    if words and re.fullmatch(r"\w{3,}id", words[-1]) and not _NOT_IDS.search(words[-1]):
        return [*words[:-1], words[-1][:-2], "id"]
    return words


def is_id_name(name: str) -> bool:
    words = split_words(name)
    return bool(words) and (words[-1] in _ID_WORDS or (len(words) > 1 and words[0] in ("id", "src", "dst")))


def is_index_name(name: str) -> bool:
    """Tells whether this is how pandas writes an index that has no name."""
    return bool(
        re.fullmatch(r"|index|level_0|unnamed: 0(\.\d+)?|__index_level_\d+__|__null_dask_index__", fold_name(name))
    )


def is_time_name(name: str) -> bool:
    """Tells whether numbers under this name are points in time."""
    words = split_words(name) or [""]
    return words[-1] in ("timestamp", "ts", "date", "datetime", "unixtime") or (len(words) > 1 and words[-1] == "at")


@lru_cache(maxsize=1 << 12)  # It is asked of every column of every table, several times.
def mask_split(name: str) -> int | None:
    """Returns the split that a column such as `train_mask` or `is_test` marks."""
    words = split_words(name)
    rest = [word for word in words if word not in ("mask", "is")]
    is_mask = len(words) == 2 and len(rest) == 1 and words != ["is", "valid"]
    return SPLIT_WORDS.get(rest[0]) if is_mask else None


def split_of_file(name: str) -> str | None:
    """Returns the split of a file such as train.txt or valid.csv.gz."""
    code = SPLIT_WORDS.get(name.partition(".")[0].lower())
    return ("train", "val", "test")[code - 1] if code else None


def explain_unfit_name(name: str, is_free_text: bool = False) -> str | None:
    """Says why a column of this name is no feature, if it is none."""
    words = split_words(name) or [""]
    if is_index_name(name):
        return "it is pandas' index"
    if is_id_name(name):
        return "it is named like an id"
    if words[-1] in ("name", "names", "title", "url", "forename", "surname", "username", "email") and not is_free_text:
        return "it is a name"
    if {"label", "labels", "target", "targets"} & set(words) or words[0] == "class":
        return "it is named like a label"
    if {"mask", "split", "fold"} & set(words) or mask_split(name) or fold_name(name) in ("train", "val", "test"):
        return "it is named like a split"
    return None


def list_id_names(stem: str) -> list[str]:
    """Returns the names that the ids of a table such as users.csv go by."""
    stems = [fold_name(stem), fold_name(stem).removesuffix("s"), re.sub("ies$", "y", fold_name(stem))]
    return [word + ending for ending in ("_id", "id", " id", "") for word in stems]


def entity_of(name: str) -> str:
    """Returns what an end's column is of: `user` for `from_user_id`, and nothing for `src`."""
    return "_".join(word for word in split_words(name) if word not in _ID_WORDS | _DIRECTIONS)


def are_two_types(src: str, dst: str) -> bool | None:
    """Tells whether ends with these names are of different node types. None means that they may be."""
    entities = {entity_of(src), entity_of(dst)}
    if len(entities) == 1 or "" in entities or any(map(_ROLES.search, entities)):
        return False
    singular = {entity.removesuffix("s") for entity in entities} | entities
    if singular & _PEOPLE and singular & _THINGS:
        return True
    return None if is_id_name(src) and is_id_name(dst) else False


def abridge(names: list[str], limit: int) -> str:
    """Lists names for a message, with an ellipsis for any beyond the first `limit`."""
    return ", ".join(names if len(names) <= limit else [*names[:limit], "..."])
