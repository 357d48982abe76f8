"""A MkDocs hook for links that leave `docs/`, such as those to source files.

They work when a page is read in the repository. On the site, they point to `repo_url`, or become
plain text if that is not set.
"""

import posixpath
import re

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.pages import Page

_LINK_TO_A_PARENT = re.compile(r"\[([^\[\]]+)\]\((\.\./[^)]+)\)")


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, **_: object) -> str:
    directory = posixpath.join("docs", posixpath.dirname(page.file.src_uri))

    def rewrite(link: re.Match[str]) -> str:
        text, target = link.groups()
        path = posixpath.normpath(posixpath.join(directory, target))
        if path.startswith("docs/"):
            return link[0]
        return f"[{text}]({config.repo_url}/blob/main/{path})" if config.repo_url else text

    return _LINK_TO_A_PARENT.sub(rewrite, markdown)
