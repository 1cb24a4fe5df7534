#include "cli/prerequisites.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdbool.h>
#include <string.h>
#include <sys/stat.h>

#include "support/cleanup.h"
#include "support/io.h"
#include "support/macros.h"
#include "support/proc.h"

#define AMPLE_MAPPINGS 131072
#define AMPLE_BACKGROUND_REQUESTS 4096
#define QEMU_VERSION(major, minor) ((major)*100 + (minor))

static struct finding finding(enum verdict verdict, const char *fix, const char *format, ...)
	PRINTF_LIKE(3, 4);

static struct finding finding(enum verdict verdict, const char *fix, const char *format, ...)
{
	struct finding result = { .verdict = verdict, .fix = fix };
	va_list values;

	va_start(values, format);
	vsnprintf(result.detail, sizeof(result.detail), format, values);
	va_end(values);
	return result;
}

#define all_well(...) finding(VERDICT_OK, NULL, __VA_ARGS__)

static bool is_root(void)
{
	return geteuid() == 0;
}

/* 0, or the errno. */
static int try_device(const char *path)
{
	CLEANUP(closep) int fd = open(path, O_RDWR | O_CLOEXEC);

	return fd < 0 ? errno : 0;
}

/* The first line that the fixed shell @command prints; empty if there is none. */
static const char *first_line_of(const char *command, char *line, int size)
{
	FILE *output = popen(command, "re"); // NOLINT(cert-env33-c): no part of it is input

	if (!output || !fgets(line, size, output))
		line[0] = '\0';
	if (output)
		pclose(output);
	line[strcspn(line, "\n")] = '\0';
	return line;
}

static struct finding check_fuse(void)
{
	int cause = try_device("/dev/fuse");

	if (cause == 0)
		return all_well("can be opened");
	if (cause == EACCES)
		return finding(VERDICT_BROKEN, "sudo chmod 666 /dev/fuse",
			       "closed to this user, who cannot mount");
	return finding(VERDICT_BROKEN, "sudo modprobe fuse",
		       "%s: nothing can be mounted (a container needs --device /dev/fuse)",
		       strerror(cause));
}

static struct finding check_fusermount(void)
{
	char path[256];

	if (is_root())
		return all_well("root mounts without it");
	if (!*first_line_of("command -v fusermount3", path, sizeof(path)))
		return finding(VERDICT_BROKEN, "sudo apt-get install fuse3",
			       "not installed: only root can mount");
	if (access("/etc/mtab", F_OK) < 0)
		return finding(VERDICT_LIMITED, "sudo ln -s ../proc/self/mounts /etc/mtab",
			       "it needs /etc/mtab, which is missing: only root can unmount");
	return all_well("%s", path);
}

static const char *kvm_fix(int cause)
{
	struct stat st;

	if (cause != EACCES)
		return "sudo modprobe kvm_intel || sudo modprobe kvm_amd";
	if (stat("/dev/kvm", &st) == 0 && st.st_gid != 0 && (st.st_mode & S_IWGRP))
		return "sudo usermod -aG kvm \"$USER\"  # then log in again";
	return "sudo chmod 666 /dev/kvm";
}

static struct finding check_kvm(void)
{
	int cause = try_device("/dev/kvm");

	if (cause == 0)
		return all_well("can be opened");
	return finding(VERDICT_LIMITED, kvm_fix(cause), "%s: VMs can only be emulated",
		       strerror(cause));
}

static bool fuse_conf_allows_others(void)
{
	CLEANUP(fclosep) FILE *file = fopen("/etc/fuse.conf", "re");
	char line[256], word[32];

	while (file && fgets(line, sizeof(line), file))
		if (sscanf(line, " %31[^# \t\r\n]", word) == 1 &&
		    strcmp(word, "user_allow_other") == 0)
			return true;
	return false;
}

static struct finding check_allow_other(void)
{
	if (fuse_conf_allows_others())
		return all_well("set in /etc/fuse.conf");
	return finding(VERDICT_LIMITED, "echo user_allow_other | sudo tee -a /etc/fuse.conf",
		       "not set: only root can mount for a VMM that runs as another user");
}

static struct finding check_map_count(void)
{
	long limit = kernel_setting("/proc/sys/vm/max_map_count");

	if (limit >= AMPLE_MAPPINGS)
		return all_well("%ld", limit);
	return finding(VERDICT_LIMITED, "sudo sysctl -w vm.max_map_count=1048576",
		       "%ld: very fragmented snapshots share less RAM with their siblings", limit);
}

static struct finding check_background_cap(void)
{
	long requests = kernel_setting("/sys/module/fuse/parameters/max_user_bgreq");
	long congested = kernel_setting("/sys/module/fuse/parameters/max_user_congthresh");
	long cap = MIN(requests, congested);

	if (cap < 0)
		return finding(VERDICT_LIMITED, "sudo modprobe fuse",
			       "unknown until fuse is loaded");
	if (cap >= AMPLE_BACKGROUND_REQUESTS)
		return all_well("%ld background requests for each mount of a user", cap);
	return finding(VERDICT_LIMITED,
		       "echo 4096 | sudo tee /sys/module/fuse/parameters/max_user_*",
		       "%ld background requests: unless root mounts, stalled reads can delay "
		       "other VMs",
		       cap);
}

static struct finding check_request_timeout(void)
{
	static const char fix[] =
		"sudo sysctl -w fs.fuse.max_request_timeout=0 fs.fuse.default_request_timeout=0"
		"  # then mount again";
	long most = kernel_setting("/proc/sys/fs/fuse/max_request_timeout");
	long usual = kernel_setting("/proc/sys/fs/fuse/default_request_timeout");

	if (most > 0)
		return finding(
			VERDICT_LIMITED, fix,
			"fs.fuse.max_request_timeout is %ld s: a VM cannot wait out a remote's "
			"outage of that length",
			most);
	if (usual > 0)
		return finding(
			VERDICT_LIMITED, fix,
			"fs.fuse.default_request_timeout is %ld s: a mount extends that, but "
			"waits out no outage of over 13 hours",
			usual);
	return all_well("none: a VM waits out a remote's outage");
}

/* A mount started from here joins this cgroup, and the setting of any above it counts too. */
static struct finding check_oom_group(void)
{
	CLEANUP(freep) char *groups = NULL;
	char path[PATH_MAX], *group = NULL, *slash;

	proc_read(getpid(), "cgroup", &groups, NULL);
	for (char *rest = groups, *line; (line = strsep(&rest, "\n"));)
		if (strncmp(line, "0::", 3) == 0)
			group = line + 3;
	for (; group; *slash = '\0') {
		snprintf(path, sizeof(path), "/sys/fs/cgroup%s/memory.oom.group", group);
		if (kernel_setting(path) > 0)
			return finding(VERDICT_LIMITED, "sudo systemctl enable --now layerfs",
				       "one OOM kill ends both processes of a mount without "
				       "CAP_SYS_RESOURCE: it is 1 in cgroup %s",
				       *group ? group : "/");
		if (!(slash = strrchr(group, '/')))
			break;
	}
	return all_well("not set for this cgroup");
}

static struct finding check_swap(void)
{
	CLEANUP(freep) char *swaps = NULL;

	read_whole_file(AT_FDCWD, "/proc/swaps", MIB, &swaps, NULL);
	if (!swaps || !strstr(swaps, "\n/"))
		return all_well("none");
	return finding(VERDICT_LIMITED, "layerfs capture --pid ...  # instead of import --diff",
		       "in use: without track_dirty_pages, Firecracker leaves swapped pages out of "
		       "its diffs");
}

/* Yama's scopes: 1 spares all but descendants, 2 all, each unless root asks; 3 is final. */
static struct finding check_ptrace(void)
{
	long scope = kernel_setting("/proc/sys/kernel/yama/ptrace_scope");

	if (scope >= 3)
		return finding(VERDICT_LIMITED,
			       "echo kernel.yama.ptrace_scope=0 | sudo tee "
			       "/etc/sysctl.d/99-ptrace.conf  # then reboot",
			       "forbidden: capture cannot read a running VMM");
	if (scope <= 0 || is_root())
		return all_well("capture can read %s", is_root() ? "any VMM" : "this user's VMMs");
	return finding(VERDICT_LIMITED, "sudo sysctl -w kernel.yama.ptrace_scope=0",
		       "restricted (scope %ld): only root can capture a running VMM", scope);
}

static struct finding check_qemu(void)
{
	char line[256], *end;
	const char *version = strstr(
		first_line_of("qemu-system-$(uname -m) --version 2>/dev/null", line, sizeof(line)),
		"version ");
	long major, minor;

	if (!version)
		return finding(VERDICT_LIMITED, "sudo apt-get install qemu-system",
			       "not installed; other VMMs need nothing from it");
	major = strtol(version + strlen("version "), &end, 10);
	minor = *end == '.' ? strtol(end + 1, NULL, 10) : 0;
	if (QEMU_VERSION(major, minor) >= QEMU_VERSION(8, 2))
		return all_well("%ld.%ld", major, minor);
	return finding(VERDICT_LIMITED, "layerfs run -- qemu-system-...  # or install 8.2 or later",
		       "%ld.%ld opens its memory for writing, so each start drops the shared cache",
		       major, minor);
}

const struct prerequisite prerequisites[] = {
	{ "/dev/fuse", check_fuse },
	{ "fusermount3", check_fusermount },
	{ "user_allow_other", check_allow_other },
	{ "max_user_bgreq", check_background_cap },
	{ "request_timeout", check_request_timeout },
	{ "memory.oom.group", check_oom_group },
	{ "swap", check_swap },
	{ "vm.max_map_count", check_map_count },
	{ "/dev/kvm", check_kvm },
	{ "ptrace", check_ptrace },
	{ "QEMU", check_qemu },
	{ 0 },
};
