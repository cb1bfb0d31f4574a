#!/bin/sh
# Change each operator and condition of the pure decisions in turn, and list the changes that no
# test notices. The argument is the path of mutmut, whose settings are in pyproject.toml.
set -eu
mutmut=$1

# mutmut needs the package at the top of its folder, so it works on a copy.
copy=.mutmut_cache
rm -rf $copy
mkdir $copy
cp -R pyproject.toml proxy/milepost tokenizers/milepost_tokenizers rig tests $copy
cd $copy

"$mutmut" run
"$mutmut" results
echo "To see one of these: cd $copy && $mutmut show NAME"
