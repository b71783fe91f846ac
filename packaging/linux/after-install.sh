#!/bin/sh
# A host without a config.toml gets one in which every setting is commented out. An existing file is never changed.
if [ ! -e /etc/gpufence/config.toml ] && [ ! -L /etc/gpufence/config.toml ]; then
	install -D -m 644 /usr/share/gpufence/config.toml /etc/gpufence/config.toml || true
fi
# Only gpufence's own services are restarted. The LSF service keeps its state in the ledger, so jobs do not notice.
if [ -d /run/systemd/system ]; then
	systemctl daemon-reload || true
	systemctl try-restart gpufence-logins.service gpufence-lsf.service gpufence-monitor.service || true
fi
