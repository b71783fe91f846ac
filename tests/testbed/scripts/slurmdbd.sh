#!/bin/bash
# Inside a sandbox whose munged runs, starts MariaDB and slurmdbd.
set -euo pipefail

mkdir /run/database /run/mysqld
mariadb-install-db --no-defaults --user=root --datadir=/run/database --skip-test-db --innodb-log-file-size=16M >/dev/null
daemon.sh start mariadbd --no-defaults --user=root --datadir=/run/database --socket=/run/mysqld/mysqld.sock \
	--skip-networking --innodb-log-file-size=16M --innodb-use-native-aio=0
until mariadb --execute='create database slurm_acct_db' 2>/dev/null; do
	daemon.sh check mariadbd
	sleep 0.1
done
install -m 600 /dev/null /etc/slurm/slurmdbd.conf
cat >/etc/slurm/slurmdbd.conf <<END
DbdHost=n1
SlurmUser=root
StorageType=accounting_storage/mysql
StorageUser=root
LogFile=/var/log/slurmdbd.log
END
daemon.sh start slurmdbd -D
until grep -qs 'slurmdbd version .* started' /var/log/slurmdbd.log; do
	daemon.sh check slurmdbd
	sleep 0.1
done
