"""A registry of classes that a config chooses by name, such as samplers and tasks."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, Literal, TypeVar

from pydantic import Field, create_model

from partition.section import Section

_Component = TypeVar("_Component")
_Class = TypeVar("_Class", bound=type)


class Registry(Generic[_Component]):
    """Maps names to classes. Each class declares its own keys in the attribute `Config`, a subclass of `common`."""

    def __init__(self, common: type[Section]) -> None:
        self._common = common
        self._classes: dict[str, Any] = {}
        self._section = common

    def register(self, name: str) -> Callable[[_Class], _Class]:
        """Returns a class decorator that makes the class available under this name."""

        def add(component: Any) -> Any:
            if name in self._classes:
                raise ValueError(f"the name {name!r} is taken by {self._classes[name].__qualname__}")
            component.name = name
            self._classes[name] = component
            self._section = self._build_section()
            return component

        return add

    def __getitem__(self, name: str | None) -> type[_Component]:
        return self._classes[str(name)]

    def __iter__(self) -> Iterator[type[_Component]]:
        return iter(self._classes.values())

    def validate(self, settings: Any) -> Any:
        """Checks a section of a config. Its name may still be unset, so it takes the keys of every class."""
        if isinstance(settings, self._common):
            settings = settings.model_dump(exclude_unset=True)
        return self._section.model_validate(settings)

    def build_default(self) -> Any:
        """Returns the section with no key set."""
        return self._section()

    def narrow(self, config: Section, name: str) -> Any:
        """Returns the named class's own `Config`, with those of the given keys that it has."""
        config_class = self._classes[name].Config
        settings = config.model_dump(include=set(config_class.model_fields), exclude_unset=True)
        return config_class.model_validate(settings | {"name": name})

    def _build_section(self) -> type[Section]:
        configs = list(dict.fromkeys(component.Config for component in self._classes.values()))
        leaves = [config for config in configs if sum(issubclass(other, config) for other in configs) == 1]
        names: Any = Literal[tuple(self._classes)]
        name_field = Field(default=None, description=self._common.model_fields["name"].description)
        return create_model(
            self._common.__name__,
            __base__=tuple(leaves[::-1]),  # pydantic lists the fields of the last base first.
            __cls_kwargs__={"use_attribute_docstrings": False},  # It has no source, for which pydantic would search.
            name=(names | None, name_field),
        )
