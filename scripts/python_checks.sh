# shellcheck shell=bash
# Finds out whether a Python can run torch_xla, and lets it. The functions take an interpreter's name or path.

is_supported() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }

is_xla_machine() {
  "$1" -c '
import platform, sys
system, (libc, version) = (sys.platform, platform.machine()), platform.libc_ver()
sys.exit(not (system == ("linux", "x86_64") and libc == "glibc" and [*map(int, version.split(".")[:2])] >= [2, 31]))
' 2>/dev/null
}

has_xla_wheels() {
  is_xla_machine "$1" && "$1" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))'
}

# Prints the path of the shared library that torch_xla links to. Many builds of Python come without it.
libpython_of() {
  "$1" -c '
import os, sys, sysconfig
path = os.path.join(sysconfig.get_config_var("LIBDIR"), "libpython%d.%d.so.1.0" % sys.version_info[:2])
print(path) if os.path.exists(path) else sys.exit(1)'
}

packages_of() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

# torch_xla looks for libpython only in the system's folders and in its own, so a link goes into the latter. The
# argument is a virtual environment.
link_libpython() {
  local venv=$1 library link
  if library=$(libpython_of "$venv/bin/python"); then
    link=$(packages_of "$venv/bin/python")/torch_xla/lib/${library##*/}
    [ -e "$link" ] || { mkdir -p "${link%/*}" && ln -sf "$library" "$link"; }
  else
    echo "WARNING: the Python of $venv has no shared libpython, which torch_xla needs. Install that library, or" \
      "delete $venv and set up again without \$PYTHON." >&2
  fi
}
