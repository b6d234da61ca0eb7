"""What the HTML pages of `diagnose` and `explain` share. Their templates lie in this folder."""

from collections.abc import Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from launch.errors import ConfigError
from partition.files.location import Location


def choose_page(output: str | None, default: Location, overwrite: bool) -> Location:
    """Returns the file to write. The `default` is ours to replace, and a file that the user names is not."""
    if not output:
        return default
    page = Location.of(output)
    if page.exists() and not overwrite:
        raise ConfigError(f"{page} exists; overwrite=true replaces it")
    return page


def render_page(template: str, values: Mapping[str, Any]) -> str:
    """Fills a template in, and escapes all text."""
    loader = PackageLoader("launch.analysis", ".")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return templates.get_template(template).render(values)
