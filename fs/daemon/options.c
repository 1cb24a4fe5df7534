#include "fs/daemon/options.h"

#include <string.h>

#include "support/cleanup.h"
#include "support/guess.h"
#include "support/io.h"
#include "support/text.h"

#define FIELD(name) offsetof(struct mount_options, name)

static const struct flag_option {
	const char *name;
	size_t field;
	bool value;
} flag_options[] = {
	{ "ro", FIELD(read_only), true },
	{ "rw", FIELD(read_only), false },
	{ "allow_other", FIELD(allow_other), true },
	{ "record", FIELD(record), true },
	{ "noprefetch", FIELD(prefetch), false },
	{ "nolearn", FIELD(no_learning), true },
	{ "fill", FIELD(fill), true },
};

static const struct number_option {
	const char *name;
	size_t field;
	uint32_t min, max, step; /* a size has a step above 1 */
} number_options[] = {
	{ "threads", FIELD(threads), 1, MAX_SERVING_THREADS, 1 },
	{ "max_read", FIELD(max_read), PAGE_BYTES, MIB, PAGE_BYTES },
	{ "readahead", FIELD(readahead), 0, 128 * KIB, PAGE_BYTES },
	{ "fetch_timeout", FIELD(fetch_timeout), 0, UINT32_MAX, 1 },
};

/* In these lists, a name that ends with '*' is a prefix. */
static const char *const for_the_kernel[] = {
	"exec",	     "noexec",	    "atime",	    "noatime",	     "default_permissions",
	"context=*", "fscontext=*", "defcontext=*", "rootcontext=*", NULL,
};

/* Meant for mount(8) and systemd, or without a meaning where nothing is written or setuid. */
static const char *const without_effect[] = {
	"defaults",   "auto",	     "noauto",	      "user",	  "user=*",	"users",
	"nouser",     "owner",	     "group",	      "nofail",	  "_netdev",	"comment=*",
	"x-*",	      "X-*",	     "suid",	      "nosuid",	  "dev",	"nodev",
	"sync",	      "async",	     "dirsync",	      "diratime", "nodiratime", "relatime",
	"norelatime", "strictatime", "nostrictatime", "lazytime", "nolazytime", NULL,
};

void mount_options_init(struct mount_options *options)
{
	*options = (struct mount_options){
		.prefetch = true,
		.max_read = 256 * KIB,
		.readahead = PAGE_BYTES,
	};
}

static bool is_listed(const char *const *list, const char *option)
{
	for (; *list; list++) {
		size_t len = strcspn(*list, "*");

		if (strncmp(*list, option, len) == 0 && ((*list)[len] || !option[len]))
			return true;
	}
	return false;
}

static int set_number(struct mount_options *options, const struct number_option *option,
		      const char *text, struct layerfs_error *err)
{
	uint64_t number;
	bool is_number = option->step > 1 ? size_parse(text, &number)
					  : decimal_parse(text, strlen(text), &number);

	if (!is_number || number > option->max || number < option->min)
		return error_set(err, -EINVAL,
				 "mount option %s: '%s' is not a number from %u to %u",
				 option->name, text, option->min, option->max);
	if (number % option->step)
		return error_set(err, -EINVAL, "mount option %s: %s is not a multiple of %u",
				 option->name, text, option->step);
	*(uint32_t *)((char *)options + option->field) = (uint32_t)number;
	return 0;
}

static int add_only(struct mount_options *options, const char *name, struct layerfs_error *err)
{
	if (options->only_count == MAX_ONLY_SNAPSHOTS)
		return error_set(err, -EINVAL, "a mount can be limited to at most %d snapshots",
				 MAX_ONLY_SNAPSHOTS);
	if (strlen(name) > MAX_TAG_BYTES)
		return error_set(err, -EINVAL, "'%.40s...' is too long to name a snapshot", name);
	snprintf(options->only[options->only_count++].name, sizeof(options->only->name), "%s",
		 name);
	return 0;
}

/* Its symlinks are followed anew at each reload, since new keys often come by moving one. */
static int set_trust(struct mount_options *options, const char *path, struct layerfs_error *err)
{
	CLEANUP(freep) char *absolute = path_absolute(path);

	if (options->trust[0])
		return error_set(err, -EINVAL, "trust is given twice: put all keys in one file");
	if (!absolute || access(absolute, F_OK) < 0)
		return error_errno(err, "cannot find the trusted keys '%s'", path);
	snprintf(options->trust, sizeof(options->trust), "%s", absolute);
	return 0;
}

static int refuse_unknown(const char *name, struct layerfs_error *err)
{
	struct guess guess = { .typed = name };

	for (size_t i = 0; i < ARRAY_SIZE(flag_options); i++)
		guess_consider(&guess, flag_options[i].name);
	for (size_t i = 0; i < ARRAY_SIZE(number_options); i++)
		guess_consider(&guess, number_options[i].name);
	guess_consider(&guess, "only");
	guess_consider(&guess, "trust");
	if (!guess.best)
		return error_set(err, -EINVAL, "unknown mount option '%s'", name);
	return error_set(err, -EINVAL, "unknown mount option '%s'; did you mean '%s'?", name,
			 guess.best);
}

int mount_options_set(struct mount_options *options, const char *name, const char *value,
		      struct layerfs_error *err)
{
	for (size_t i = 0; i < ARRAY_SIZE(flag_options); i++) {
		if (strcmp(name, flag_options[i].name) != 0)
			continue;
		if (value)
			return error_set(err, -EINVAL, "mount option %s takes no value", name);
		*((bool *)options + flag_options[i].field) = flag_options[i].value;
		return 0;
	}
	for (size_t i = 0; i < ARRAY_SIZE(number_options); i++)
		if (strcmp(name, number_options[i].name) == 0)
			return set_number(options, &number_options[i], value ? value : "", err);
	if (strcmp(name, "only") != 0 && strcmp(name, "trust") != 0)
		return refuse_unknown(name, err);
	if (!value || !*value)
		return error_set(err, -EINVAL, "mount option %s needs a value", name);
	return strcmp(name, "only") == 0 ? add_only(options, value, err)
					 : set_trust(options, value, err);
}

/* libfuse would split the option at each comma that has no backslash. */
static int add_kernel_flag(struct mount_options *options, const char *flag,
			   struct layerfs_error *err)
{
	size_t used = strlen(options->kernel_flags);
	char *out = options->kernel_flags + used;

	if (1 + 2 * strlen(flag) >= sizeof(options->kernel_flags) - used)
		return error_set(err, -EINVAL, "the mount options are too long");
	for (*out++ = ','; *flag; *out++ = *flag++)
		if (*flag == ',' || *flag == '\\')
			*out++ = '\\';
	*out = '\0';
	return 0;
}

static int parse_one(struct mount_options *options, char *option, struct layerfs_error *err)
{
	char *value = option;
	size_t len;

	if (!*option || is_listed(without_effect, option))
		return 0;
	if (is_listed(for_the_kernel, option))
		return add_kernel_flag(options, option, err);
	strsep(&value, "=");
	len = value ? strlen(value) : 0;
	if (len >= 2 && value[0] == '"' && value[len - 1] == '"') {
		value[len - 1] = '\0';
		value++;
	}
	return mount_options_set(options, option, value, err);
}

/* As for mount(8), a comma between double quotes ends nothing. NULL if one is left open. */
static char *option_end(char *option)
{
	bool quoted = false;

	for (; *option && (quoted || *option != ','); option++)
		quoted ^= *option == '"';
	return quoted ? NULL : option;
}

int mount_options_parse(struct mount_options *options, const char *list, struct layerfs_error *err)
{
	CLEANUP(freep) char *copy = string_format("%s,", list);
	int ret = 0;

	if (!copy)
		return error_no_memory(err);
	for (char *option = copy, *end; *option && ret == 0; option = end + 1) {
		end = option_end(option);
		if (!end)
			return error_set(err, -EINVAL, "the mount options lack a closing quote");
		*end = '\0';
		ret = parse_one(options, option + strspn(option, " "), err);
	}
	return ret;
}
