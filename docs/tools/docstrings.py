"""A Griffe extension that turns two habits of our docstrings into what mkdocstrings can show."""

import re

import griffe

_EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring is None:
            return
        # Markdown would read `>>>` as three levels of quotation.
        text = _EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
        text = re.sub(r" +# doctest: .*", "", text)
        # Keras's name for the arguments of `call`. What follows the colon becomes the section's title.
        obj.docstring.value = text.replace("\nCall arguments:\n", "\nArgs: Call arguments:\n")
