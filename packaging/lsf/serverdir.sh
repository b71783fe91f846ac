#!/bin/sh
# Usage: serverdir.sh add|remove LSF_SERVERDIR
# Copies gpufence's eexec, elim and esub into LSF_SERVERDIR, or takes them out. The site's own eexec is kept as
# eexec.site meanwhile, and no file of the site's is ever overwritten. It is safe to run this twice.
set -eu
sources=/usr/local/lib/gpufence/lsf

# Ends the script with the message $1 and the exit status $2.
fail() {
	echo "gpufence: $1" >&2
	exit "$2"
}

# Whether the file $1 is one of our copies, or a link such as release 0.2.0 made.
is_ours() {
	readlink "$1" | grep -q lib/gpufence/lsf/ || grep -qsx '# This file belongs to gpufence\.' "$1"
}

# Whether the file $1 exists and is the site's own.
is_the_sites() {
	{ [ -e "$1" ] || [ -L "$1" ]; } && ! is_ours "$1"
}

# Copies our file $1 to $2. It is renamed into place, so that a job which starts meanwhile never runs half of it.
copy() {
	install -m 755 "$sources/$1" .gpufence.new
	mv -fT .gpufence.new "$2"
}

# Adds our three files, or changes nothing if one of their names is taken by the site.
add() {
	# IBM's LSF has a MELIM, which starts every elim.*. volclava has none, and starts only elim.
	if [ -e melim ]; then elim=elim.gpufence; else elim=elim; fi
	for name in "$elim" esub.gpufence; do
		! is_the_sites "$name" || fail "$PWD/$name is not gpufence's; move it away and run this again" 1
	done
	! is_the_sites eexec || cp -aT --backup=numbered eexec eexec.site
	copy eexec eexec
	copy elim.sh "$elim"
	copy esub.sh esub.gpufence
}

# Removes those of our files that exist, and gives the site's eexec its name back.
remove() {
	if is_ours eexec && is_the_sites eexec.site; then
		mv -fT eexec.site eexec
	fi
	for name in eexec elim elim.gpufence esub.gpufence; do
		! is_ours "$name" || rm -f "$name"
	done
}

case $#:${1-} in
2:add | 2:remove) ;;
*) fail "usage: $0 add|remove LSF_SERVERDIR" 2 ;;
esac
[ -e "$2/sbatchd" ] || fail "'$2' has no sbatchd, so it is not LSF_SERVERDIR; run this in LSF's environment" 2
cd -- "$2"
if [ "$1" = add ]; then add; else remove; fi
