#include "layers/remote/backends/user_file.h"

#include <fcntl.h>
#include <pwd.h>
#include <string.h>

#include "support/cleanup.h"
#include "support/io.h"
#include "support/text.h"

#define MAX_FILE_BYTES (4 * MIB)
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

char *user_file_path(const char *variable, const char *suffix, const char *in_home)
{
	const char *home = environment("HOME");
	struct passwd entry, *found = NULL;
	char buf[4096];

	if (environment(variable))
		return string_format("%s%s", environment(variable), suffix);
	/* A system service has no $HOME. */
	if (!home && getpwuid_r(geteuid(), &entry, buf, sizeof(buf), &found) == 0 && found)
		home = found->pw_dir;
	return string_format("%s/%s", home ?: "", in_home);
}

int user_file_read(const char *path, char **text, struct layerfs_error *err)
{
	CLEANUP(freep) char *bytes = NULL;
	const char *start;
	size_t len = 0;
	int ret;

	if (!path)
		return error_no_memory(err);
	ret = read_whole_file(AT_FDCWD, path, MAX_FILE_BYTES, &bytes, &len);
	if (ret < 0 && ret != -ENOENT && ret != -ENOTDIR)
		return error_set(err, -EINVAL, "cannot read %s: %s", path, strerror(-ret));
	start = bytes ?: "";
	if (strlen(start) < len)
		return error_set(err, -EINVAL,
				 "%s holds NUL bytes, as UTF-16 does; save it as UTF-8", path);
	*text = strdup(start +
		       (string_starts(start, BYTE_ORDER_MARK) ? strlen(BYTE_ORDER_MARK) : 0));
	return *text ? 0 : error_no_memory(err);
}
