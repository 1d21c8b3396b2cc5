"""The headings of a text: Markdown's, underlined ones, or the definitions in source code.

Every pattern here takes time in proportion to its input, as they also run outside the workers.
"""

import re
from collections.abc import Iterator

from sandbox.content.documents.document import MAX_HEADING_CHARS, Heading, one_line

MARKDOWN_SUFFIXES = {".md", ".markdown", ".mdx", ".qmd", ".rmd"}
PROSE_SUFFIXES = {"", ".txt", ".text", ".rst", ".adoc"}
CODE_SUFFIXES = {
    *(".py", ".pyi", ".rb", ".js", ".jsx", ".mjs", ".cjs", ".ts", ".tsx", ".go", ".rs", ".php"),
    *(".java", ".kt", ".scala", ".swift", ".cs", ".lua", ".jl"),
}

_MARKDOWN = re.compile(
    r"""
    (?:^|(?<=\f))(?:
        [ ]{0,3}(?P<fence>`{3,}+(?![^\n]*`)|~{3,}+)(?P<language>[^\n\f]*)
      | (?P<hashes>\#{1,6})[ \t]+(?P<title>[^\n\f]+)
      | (?P<underlined>[^\W_][^\n\f]{0,200}+)\n(?P<rule>={3,}+|-{3,}+|~{3,}+|\^{3,}+)[ ]*+$
    ) | \f
    """,
    re.MULTILINE | re.VERBOSE,
)
_STRETCH_CHARS = 2**17
_FRONT_MATTER = re.compile(r"---\n.{0,10000}?\n---\n", re.DOTALL)
_MARKUP = re.compile(r"\]\([^()]*\)|\*\*|[\[\]`¶]|\\(?=\W)|\{#[^{}]*\}|</?(?:a|img)\b[^<>]*>")

_LINE = re.compile(r"^([ \t]*+)(\S.*)", re.MULTILINE)
_DEFINITION = re.compile(
    r"(?:(?:export|default|pub(?:\(\w+\))?|async|public|private|protected|internal|static|final"
    r"|abstract|sealed|data|local|unsafe) ){0,4}"
    r"(?:class|def|fn|fun|func|function|impl|interface|module|struct|enum|trait) "
    r"(?:\([^()]*\) )?(\w[\w.]*)(?:[(<\[]|:| ?\{| [(<:]| (?:extends|implements|for) |$)"
)
_CONTINUATION = re.compile(r"[)\]{}]|end\b|where\b")
_PREAMBLE = ("@", "#", "//", "/*", "*", "--")  # decorators, attributes and comments


def of_markdown(text: str, *, certain: bool = True) -> list[Heading]:
    """The headings outside fenced code.

    Args:
        certain: Whether the text is known to be Markdown. If not, `# words` may be a comment, and
            is a heading only with a blank line after it.
    """
    headings, fence = [], ""
    rules = ["=", "-"]  # reStructuredText ranks the others by their first use
    front_matter = _FRONT_MATTER.match(text)
    for match in scan(_MARKDOWN, text, front_matter.end() if front_matter else 0):
        start, end = match.span()
        if match[0] == "\f":
            fence = ""
        elif found := match["fence"]:
            if fence:
                fence = "" if found.startswith(fence) and not match["language"].strip() else fence
            elif certain or found[0] == "`":  # elsewhere, tildes underline
                fence = found
        elif fence:
            continue
        elif hashes := match["hashes"]:
            if certain or len(hashes) > 1 or text.startswith("\n\n", end):
                title = match["title"].rstrip()
                title = title.rstrip("#") if title.rstrip("#").endswith(" ") else title
                headings.append(Heading(start, len(hashes), _plain_title(title)))
        elif (rule := match["rule"][0]) == "~" and certain:
            fence = match["rule"]
        else:
            rules += [] if rule in rules else [rule]
            headings.append(
                Heading(start, rules.index(rule) + 1, _plain_title(match["underlined"]))
            )
    return headings


def scan(pattern: re.Pattern[str], text: str, start: int = 0) -> Iterator[re.Match[str]]:
    """The matches of a pattern of lines, a stretch at a time so that other threads may run."""
    while start < len(text):
        least = start + _STRETCH_CHARS
        end = text.find("\n\n", least, least + _STRETCH_CHARS) + 1 or text.find("\n", least) + 1
        yield from pattern.finditer(text, start, end or len(text))
        start = end or len(text)


def _plain_title(markdown: str) -> str:
    return one_line(_MARKUP.sub("", markdown[: 10 * MAX_HEADING_CHARS]))[:MAX_HEADING_CHARS]


def of_code(text: str, whole_up_to: int) -> list[Heading]:
    """A heading for each class and function, and an empty one where it ends.

    Those inside a definition of at most `whole_up_to` characters are left out.
    """
    headings: list[Heading] = []
    enclosing: list[int] = []  # positions in `headings`
    for heading in _definitions(text):
        while enclosing and headings[enclosing[-1]].level >= heading.level:
            ended = enclosing.pop()
            if heading.offset - headings[ended].offset <= whole_up_to:
                del headings[ended + 1 :]
        if heading.text:
            enclosing.append(len(headings))
        headings.append(heading)
    return headings[:-1]


def _definitions(text: str) -> Iterator[Heading]:
    """Definitions and their ends, by indentation. The last is the end of the text."""
    indents: list[int] = []
    preamble = None  # where the comments and decorators above the next statement begin
    for line in _LINE.finditer(text):
        indent, code = len(line[1]), line[2]
        if code.startswith(_PREAMBLE):
            preamble = line.start() if preamble is None else preamble
            continue
        if _CONTINUATION.match(code):
            continue
        start, preamble = line.start() if preamble is None else preamble, None
        depth = len(indents)
        while indents and indents[-1] >= indent:
            indents.pop()
        if definition := _DEFINITION.match(code):
            indents.append(indent)
            yield Heading(start, len(indents), definition[1][:MAX_HEADING_CHARS])
        elif len(indents) < depth:
            yield Heading(start, len(indents) + 1, "")
    yield Heading(len(text), 1, "")
