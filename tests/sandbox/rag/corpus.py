"""A labelled corpus that every machine has: the functions of Python's standard library.

The first paragraph of a function's docstring is a query. Its one right answer is the function's
source with that paragraph taken out.
"""

import ast
import random
import sysconfig
from pathlib import Path


def labelled(count):
    """Up to `count` triples of (id, text, query), the same ones for a given Python."""
    found = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node)):
                summary, _, rest = docstring.partition("\n\n")
                node.body[0].value.value = rest
                query, text = " ".join(summary.split()), ast.unparse(node)
                if 5 <= len(query.split()) <= 20 and 100 <= len(text) <= 1200:
                    found[query] = f"{path.stem}.{node.name}:{node.lineno}", text, query
    triples = list(found.values())
    random.Random(0).shuffle(triples)
    return triples[:count]
