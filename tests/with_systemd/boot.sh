#!/bin/sh
# Becomes systemd, as process 1 of new namespaces, with kvd installed as docs/deploying.md says.
# Arguments: the checkout, Python's prefix, its version, and the site-packages to use.
set -eu
[ $$ = 1 ] || { echo "run this only as process 1 of new namespaces" >&2; exit 1; }

# All that systemd could write to is either this namespace's own, or read-only.
mount -t tmpfs -o mode=755 none /run
mkdir -p /run/opt /run/dev /run/etc/upper /run/etc/work /run/units/kvd.service.d
mount -t tmpfs -o mode=755 none /run/opt
mkdir -p /run/opt/kvd/bin /run/opt/kvd/source /run/opt/kvd/python /run/opt/kvd/packages
mount --bind -o ro "$1" /run/opt/kvd/source
mount --bind -o ro "$2" /run/opt/kvd/python
mount --bind -o ro "$4" /run/opt/kvd/packages
mount --rbind /run/opt /opt
mount -t tmpfs -o mode=755 none /run/dev
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /run/dev
mount --bind /run/dev /dev
mount -t overlay -o lowerdir=/etc,upperdir=/run/etc/upper,workdir=/run/etc/work none /etc
mount -t tmpfs -o mode=755 none /var
mkdir -m 1777 /var/tmp
mount -t tmpfs none /tmp
mount --bind -o ro /proc/sys /proc/sys
mount -t sysfs -o ro none /sys
mount -t cgroup2 none /sys/fs/cgroup
mount -o remount,bind,ro /

cat > /opt/kvd/bin/kvd <<END
#!/bin/sh
export PYTHONHOME=/opt/kvd/python LD_LIBRARY_PATH=/opt/kvd/python/lib PYTHONPATH=/opt/kvd/source:/opt/kvd/packages
exec /opt/kvd/python/bin/python$3 -m kvd "\$@"
END
chmod 755 /opt/kvd/bin/kvd
cd /opt/kvd/source
install -Dm644 systemd/kvd.sysusers /etc/sysusers.d/kvd.conf
systemd-sysusers kvd.conf
install -Dm644 config/kvd.toml /etc/kvd/kvd.toml
install -m644 systemd/kvd.service /run/units

# None of the machine's own units run, not even the journal.
printf '[Service]\nStandardOutput=append:/run/kvd.log\n' > /run/units/kvd.service.d/log.conf
printf '[Unit]\nDescription=Nothing\n' > /run/units/sysinit.target
exec setpriv --bounding-set=-sys_boot,-sys_time,-sys_module,-sys_rawio \
    env -i container=kvd-test SYSTEMD_UNIT_PATH=/run/units SYSTEMD_GENERATOR_PATH=/run/none \
    /lib/systemd/systemd --unit=sysinit.target --log-target=null
