"""What every command shares: other tools' spellings, usage errors as our own, and grouped help."""

from collections.abc import Callable
from typing import Any, TypeVar

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from onnxreduce._cli import show
from onnxreduce._cli.foreign_flags import MANY, NONE, ONE
from onnxreduce._cli.spellings import respelled
from onnxreduce._core.errors import InputError

F = TypeVar("F", bound=Callable[..., Any])

_GROUPS = (
    "Arguments",
    "Common",
    "Options",
    "Fixing",
    "Inputs",
    "Comparison",
    "Runtimes",
    "What to compare with",
    "TensorRT's builder",
    "Your own check",
    "Effort",
    "Output",
)


class _Subcommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = (each for each in self.get_params(ctx) if isinstance(each, TyperOption))
        takes = {flag: _values_of(e) for e in options for flag in (*e.opts, *e.secondary_opts)}
        if ctx.resilient_parsing:
            return super().parse_args(ctx, args)
        # Known early, so that a mistake in the flags is reported as JSON too.
        show.style = show.Style(json="--json" in args)
        words, ignored = respelled(args, takes)
        if ignored and {"-q", "--quiet"}.isdisjoint(words):
            show.say(f"Ignored, with nothing written to any path: {', '.join(ignored)}.", err=True)
        try:
            return super().parse_args(ctx, words)
        except Exception as error:
            # A usage error's class is Click's in some releases of Typer, and private in others.
            if not hasattr(error, "format_message"):
                raise
            message = error.format_message().rstrip(".")
            raise InputError(f"{message}. See {ctx.command_path} --help.") from None

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Typer groups flags only through Rich, which takes longer to load than all the rest."""
        groups: dict[str, list[tuple[str, str]]] = {name: [] for name in _GROUPS}
        for each in self.get_params(ctx):
            if record := each.get_help_record(ctx):
                usual = "Options" if isinstance(each, TyperOption) else "Arguments"
                group = "Output" if each.name == "help" else getattr(each, "rich_help_panel", None)
                groups.setdefault(group or usual, []).append(record)
        for name, records in groups.items():
            if records:
                with formatter.section(name):
                    formatter.write_dl(records, col_max=26)


def _values_of(option: TyperOption) -> int:
    return NONE if option.is_flag else MANY if option.multiple else ONE


class _Group(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_help = len(args) == 2 and args[0] in self.commands and args[1] in ctx.help_option_names
        if is_help and not ctx.resilient_parsing:
            # Parsing would load Typer's validators, which doubles the wait.
            command = self.commands[args[0]]
            typer.echo(command.get_help(command.context_class(command, ctx, args[0])))
            raise typer.Exit
        return super().parse_args(ctx, args)


class App(typer.Typer):
    def __init__(self, **settings: Any) -> None:
        super().__init__(cls=_Group, rich_markup_mode=None, **settings)

    def command(self, *arguments: Any, **settings: Any) -> Callable[[F], F]:
        settings.setdefault("cls", _Subcommand)
        return super().command(*arguments, **settings)
