"""Real web apps for a browser to use, from their registries. Each yields its URL.

`pages/` has the little that an app's owner would write: a form, a page, an API's description.
"""

import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.rigs import npm, rootfs
from tests.rigs.chromium import SITE_ADDRESS
from tests.rigs.pythons import environment
from tests.rigs.servers import server

PAGES = Path(__file__).with_name("pages")
PYTHON_PACKAGES = ("django==5.2.*", "jupyterlab==4.7.*", "sphinx==9.0.*")
NPM_PACKAGES = (
    *("@mui/material@9.6.0", "@emotion/react@11.14.0", "@emotion/styled@11.14.1"),
    *("react@19.3.1", "react-dom@19.3.1", "esbuild@0.28.2"),
    *("monaco-editor@0.58.0", "codemirror@6.0.2", "swagger-ui-dist@5.36.0"),
)

DJANGO_SETTINGS = """
ALLOWED_HOSTS = ["*"]
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
"""
DJANGO_USERS = """
from django.core.management import call_command
call_command("migrate")
from django.contrib.auth.models import User
User.objects.create_superuser("admin", password="correct horse")
User.objects.bulk_create(User(username=f"user{n:03}", email=f"{n}@example.com") for n in range(200))
"""
#: Sphinx documents these parts of Python's library from their docstrings.
MODULES = ("argparse", "json", "logging", "pathlib", "textwrap")


@contextmanager
def _serve(directory, command, env=None):
    with server(directory, command, env, SITE_ADDRESS) as port:
        yield f"http://{SITE_ADDRESS}:{port}"


@contextmanager
def django(directory):
    """The admin site of a new project, with 200 users."""
    programs = environment(*PYTHON_PACKAGES)

    def build(project):
        project.mkdir()
        rootfs.run(programs / "django-admin", "startproject", "shop", project)
        with (project / "shop/settings.py").open("a") as settings:
            settings.write(DJANGO_SETTINGS)
        rootfs.run(programs / "python", project / "manage.py", "shell", "-c", DJANGO_USERS)

    recipe = PYTHON_PACKAGES, DJANGO_SETTINGS, DJANGO_USERS
    shutil.copytree(rootfs.cached("django", recipe, _as_folder(build)), directory)
    command = [programs / "python", "manage.py", "runserver", "--noreload"]
    with _serve(directory, [*command, SITE_ADDRESS + ":{port}"]) as url:
        yield f"{url}/admin/"


@contextmanager
def jupyterlab(directory):
    programs = environment(*PYTHON_PACKAGES)
    command = [programs / "jupyter-lab", "--no-browser", "--allow-root", f"--ip={SITE_ADDRESS}"]
    command += ["--port={port}", "--IdentityProvider.token=test"]
    # Nothing may call its makers' sites.
    command += ["--LabApp.news_url=", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with _serve(directory, command, {"PATH": f"{programs}:/usr/bin:/bin"}) as url:
        yield f"{url}/lab?token=test&reset"


@contextmanager
def static_site(directory):
    """Serves mui.html, monaco.html, codemirror.html, swagger.html and sphinx/."""
    recipe = (
        PYTHON_PACKAGES,
        NPM_PACKAGES,
        MODULES,
        [f.read_text() for f in sorted(PAGES.iterdir())],
    )
    site = rootfs.cached("web-apps", recipe, _as_folder(_build_static_site))
    command = [sys.executable, "-m", "http.server", "-b", SITE_ADDRESS, "-d", site, "{port}"]
    with _serve(directory, command) as url:
        yield url


def _build_static_site(site):
    modules = npm.install(*NPM_PACKAGES) / "node_modules"
    shutil.copytree(PAGES, site)
    (site / "node_modules").symlink_to(modules)
    [esbuild] = modules.glob("@esbuild/*/bin/esbuild")
    options = "--bundle", "--minify", "--jsx=automatic", f"--outdir={site}/built"
    rootfs.run(esbuild, *site.glob("*.jsx"), *options)

    (source := site / "sphinx-source").mkdir()
    (source / "conf.py").write_text('project = "Library"\nextensions = ["sphinx.ext.autodoc"]\n')
    contents = "".join(f"   {name}\n" for name in MODULES)
    (source / "index.rst").write_text(f"Library\n=======\n\n.. toctree::\n\n{contents}")
    for name in MODULES:
        text = f"{name}\n{'=' * len(name)}\n\n.. automodule:: {name}\n   :members:\n"
        (source / f"{name}.rst").write_text(text)
    rootfs.run(environment(*PYTHON_PACKAGES) / "sphinx-build", "-q", source, site / "sphinx")


def _as_folder(build):
    """The cache clears away a file that an interrupted build has left, but not a folder."""

    def build_aside(path):
        draft = path.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        build(draft)
        draft.rename(path)

    return build_aside
