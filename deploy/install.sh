#!/bin/sh
# Installs vllm-graft into an image, from the folder that holds this one. Never imports torch or vLLM.
set -eu
root="$(cd "$(dirname "$0")/.." && pwd)"
cd /
export PIP_NO_CACHE_DIR=1 PIP_BREAK_SYSTEM_PACKAGES=1 PIP_DISABLE_PIP_VERSION_CHECK=1
site="$(python3 -c 'import site; print(site.getsitepackages()[0])')"
has() { python3 -c "import importlib.util as u; exit(not getattr(u.find_spec('$1'), 'origin', None))"; }

mkdir -p "$site"
echo "$root/src" >"$site/vllm-graft.pth"
printf '#!/bin/sh\nexec python3 -m vllm_graft "$@"\n' >/usr/local/bin/vllm-graft
chmod 755 /usr/local/bin/vllm-graft

if has vllm || [ -d /usr/local/corex ]; then
    # A vendor's image: add only the packages that it lacks, and none of their dependencies.
    while read -r pin hash; do
        if ! has "${pin%%==*}"; then
            echo "$pin $hash" >>/tmp/missing.txt
        fi
    done <"$root/deploy/wheels.txt"
    if [ -f /tmp/missing.txt ] && [ -d "$root/wheels" ]; then
        python3 -m pip install --no-index --no-deps --find-links "$root/wheels" --requirement /tmp/missing.txt
    elif [ -f /tmp/missing.txt ]; then
        python3 -m pip install --no-deps --requirement /tmp/missing.txt
    fi
    rm -f /tmp/missing.txt
    vllm-graft patch
    # The platform's tracebacks show the tree under lib as well as lib64. They should be one folder.
    for tree in /usr/local/corex/lib*/python3/dist-packages/vllm; do
        if [ -d "$tree" ]; then vllm-graft patch --tree "$tree"; fi
    done
else
    python3 "$root/scripts/cpu_torch.py"
    python3 -m pip install --editable "$root[ray]"
    vendored="$(python3 -m vllm_graft vendor)"
    echo "$vendored" >"$site/vllm-vendored.pth"
    if has triton && ! command -v cc >/dev/null; then # Triton builds its launcher when it first runs
        apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev
        rm -rf /var/lib/apt/lists/*
    fi
fi

if [ "${RUN_AS:-root}" != root ]; then
    useradd --create-home --uid "$RUN_AS" graft
    chmod -R a+rX "$root"
fi
touch /etc/vllm-graft-image
