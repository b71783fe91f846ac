# scripts/make-packages.sh defines version, tree and listing. The files are packed as they are.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.xzdio
%global _rpmfilename %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm

Name: gpufence
Version: %{version}
Release: 1
Summary: Typed GPUs and GPU partitions for Slurm, PBS and LSF
License: MIT OR Apache-2.0
AutoReqProv: no
Requires: glibc >= 2.28

%description
Reports a node's GPUs and partitions by type, and has the kernel's device
cgroup keep each job to its own. Installing it changes no scheduler's
configuration; "gpufence config" prints what to add.

%install
mkdir -p %{buildroot}
cp -a %{tree}/usr %{buildroot}

%post -f %{_sourcedir}/after-install.sh

%postun -f %{_sourcedir}/after-removal.sh

%files -f %{listing}
%defattr(-,root,root,-)
