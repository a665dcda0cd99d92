"""How a helper process of ours is started."""

import os
import sys

_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def python_command(module: str, *arguments: str) -> list[str]:
    """Run `module.main()` with this process's libraries, but not its script's folder, whose files may shadow them."""
    own = {os.getcwd(), os.path.dirname(os.path.abspath((sys.argv or [""])[0]))}
    path = [each for each in map(os.path.abspath, sys.path) if each not in own or each.endswith("-packages")]
    code = f"import sys; sys.path[:] = sys.argv.pop().split({os.pathsep!r}); from {module} import main; main()"
    return [sys.executable, "-S", "-c", code, *arguments, os.pathsep.join(dict.fromkeys([*path, _PACKAGE_PARENT]))]
