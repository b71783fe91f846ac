#!/bin/sh
# Slurm refuses a PluginDir that names a missing folder, which would stop every Slurm command on this host.
folder=/usr/lib/gpufence/slurm
if grep -Rqsi "^[^#]*PluginDir.*$folder" /etc/slurm /etc/slurm-llnl /run/slurm/conf /usr/local/etc /opt/slurm/etc; then
	mkdir -p $folder
fi
# Delete config.toml if the site has set nothing in it. This script also runs in an upgrade, where the command exists.
if [ ! -e /usr/bin/gpufence ] && [ "$(grep -sc '^[^#]' /etc/gpufence/config.toml)" = 0 ]; then
	rm /etc/gpufence/config.toml && rmdir --ignore-fail-on-non-empty /etc/gpufence
fi
if [ -d /run/systemd/system ]; then
	[ -e /usr/bin/gpufence ] || systemctl stop gpufence-logins.service gpufence-lsf.service gpufence-monitor.service 2>/dev/null
	systemctl daemon-reload || true
fi
