"""A MkDocs hook that brings files from outside docs/ into the site.

The pages link to examples and other files by their places in the repository, so that the links work on a Git
host. Here each such file becomes a page of the site, and the README becomes its home page.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
_RELATIVE_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")
_LANGUAGES = {".py": "python", ".c": "c", ".toml": "toml"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pending = ["README.md", *(f"docs/{page.src_uri}" for page in files.documentation_pages())]
    while pending:
        path = pending.pop()
        if not path.startswith("docs/"):
            if files.get_file_from_path(_place_in_site(path)) or not (ROOT / path).is_file():
                continue  # MkDocs itself reports a link to a missing file.
            files.append(_page_for(path, config))
        if path.endswith(".md"):
            targets = (_resolve(link, path) for link in _RELATIVE_LINK.findall(_read(path)))
            pending += [target for target in targets if not target.startswith("docs/")]
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    place = page.file.src_uri
    path = _place_in_repository(place)

    def link_in_site(link: re.Match[str]) -> str:
        return posixpath.relpath(_place_in_site(_resolve(link[0], path)), posixpath.dirname(place) or ".")

    return _RELATIVE_LINK.sub(link_in_site, markdown) if path.endswith(".md") else markdown


def _page_for(path: str, config: MkDocsConfig) -> File:
    content = _read(path)
    if not path.endswith(".md"):
        content = f"# `{path}`\n\n````{_LANGUAGES.get(Path(path).suffix, 'text')}\n{content}````\n"
    inclusion = InclusionLevel.INCLUDED if path == "README.md" else InclusionLevel.NOT_IN_NAV
    return File.generated(config, _place_in_site(path), content=content, inclusion=inclusion)


def _place_in_site(path: str) -> str:
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return "index.md" if path == "README.md" else f"repository/{path}.md"


def _place_in_repository(place: str) -> str:
    if place.startswith("repository/"):
        return place.removeprefix("repository/").removesuffix(".md")
    return "README.md" if place == "index.md" else f"docs/{place}"


def _resolve(link: str, source: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(source), link))


def _read(path: str) -> str:
    return (ROOT / path).read_text("utf-8")
