/* A new secret, in a file of its own. */
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <string.h>
#include <sys/random.h>

#include <layerfs/remote.h>

#include "support/cleanup.h"
#include "support/error.h"
#include "support/io.h"
#include "support/text.h"
#include "verify/secret.h"

static int write_new_secret(int fd)
{
	CLEANUP(secret_wipe) struct secret secret = { 0 };
	char text[SECRET_DIGITS + 1];
	int ret;

	if (getrandom(&secret, sizeof(secret), 0) != sizeof(secret) || fchmod(fd, 0600) < 0)
		return negative_errno();
	hex_encode(text, secret.bytes, sizeof(secret));
	text[SECRET_DIGITS] = '\n';
	ret = write_all(fd, text, sizeof(text));
	explicit_bzero(text, sizeof(text));
	return ret == 0 && fsync(fd) < 0 ? negative_errno() : ret;
}

/* What it encrypts is lost with it, so its name must be durable too. */
static int sync_folder_of(const char *path)
{
	char copy[PATH_MAX];
	CLEANUP(closep) int fd = -1;

	snprintf(copy, sizeof(copy), "%s", path);
	fd = open(dirname(copy), O_RDONLY | O_CLOEXEC);
	return fd >= 0 && fsync(fd) < 0 ? negative_errno() : 0;
}

int layerfs_keygen(const char *path, struct layerfs_error *err)
{
	CLEANUP(closep) int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	int ret;

	if (fd < 0 && errno == EEXIST)
		return error_set(err, -EEXIST, "%s exists, and a secret is never overwritten",
				 path);
	if (fd < 0)
		return error_errno(err, "cannot create %s", path);
	ret = write_new_secret(fd) ?: sync_folder_of(path);
	if (ret == 0)
		return 0;
	unlink(path);
	return error_cause(err, ret, "cannot write %s", path);
}
