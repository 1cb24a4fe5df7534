#include "layers/remote/backends/docker_config.h"

#include <jansson.h>
#include <openssl/evp.h>

#include "layers/remote/backends/credential_helper.h"
#include "layers/remote/backends/user_file.h"
#include "support/text.h"

/* The name under which Docker keeps the credentials of its own registry. */
#define DOCKER_HUB_KEY "https://index.docker.io/v1/"
/* How a helper says that it has nothing for a registry. */
#define HELPER_HAS_NONE "credentials not found"

void login_free(struct login *login)
{
	free(login->basic);
	free(login->identity_token);
	free(login->registry_token);
	free(login->helper);
	free(login->problem);
	*login = (struct login){ 0 };
}

/* How well a key fits a repository. A namespace adds its length, so the longest is best. */
enum fit {
	FIT_NONE,
	FIT_URL, /* Docker takes a URL for its host, whatever its path */
	FIT_API,
	FIT_HOST,
};

struct host_name {
	char text[MAX_LOCATION_BYTES + 1];
};

/* One spelling for all names of a registry. */
static struct host_name host_name(const char *host, size_t len)
{
	size_t port_len = strlen(":443");
	struct host_name name;

	if (len > port_len && memcmp(host + len - port_len, ":443", port_len) == 0)
		len -= port_len;
	snprintf(name.text, sizeof(name.text), "%.*s", (int)len, host);
	if (strcasecmp(name.text, "index.docker.io") == 0 ||
	    strcasecmp(name.text, "registry-1.docker.io") == 0)
		return (struct host_name){ "docker.io" };
	return name;
}

static bool is_namespace_of(const char *path, size_t len, const char *repository)
{
	return strncmp(path, repository, len) == 0 && strchr("/", repository[len]);
}

/* A key is [SCHEME://]HOST[/v1|/v2][/NAMESPACE][/]. */
static size_t fit_of(const char *key, const char *host, const char *repository)
{
	const char *scheme_end = strstr(key, "://"), *name = scheme_end ? scheme_end + 3 : key;
	size_t name_len = strcspn(name, "/");
	const char *path = name + name_len + strspn(name + name_len, "/");
	size_t len = strlen(path);

	if (strcasecmp(host_name(name, name_len).text, host_name(host, strlen(host)).text) != 0)
		return FIT_NONE;
	while (len && path[len - 1] == '/')
		len--;
	if (len == 0)
		return strcmp(key, host) == 0 ? FIT_HOST : FIT_API;
	if (is_namespace_of(path, len, repository))
		return FIT_HOST + len;
	if (is_namespace_of("v1", 2, path) || is_namespace_of("v2", 2, path)) {
		if (len == 2)
			return FIT_API;
		if (is_namespace_of(path + 3, len - 3, repository))
			return FIT_HOST + len - 3;
	}
	return scheme_end ? FIT_URL : FIT_NONE;
}

/* The value of the key that fits best. Beside a helper, `docker login` leaves empty objects. */
static json_t *best_entry(json_t *entries, const char *host, const char *repository, size_t *fit)
{
	json_t *entry, *best = NULL;
	const char *key;

	*fit = FIT_NONE;
	json_object_foreach (entries, key, entry) {
		size_t own = fit_of(key, host, repository);

		if (own > *fit && (json_is_string(entry) || json_object_size(entry))) {
			*fit = own;
			best = entry;
		}
	}
	return best;
}

/* In any letter case, as Docker reads them. */
static json_t *member(json_t *object, const char *name)
{
	const char *key;
	json_t *value;

	json_object_foreach (object, key, value) {
		if (strcasecmp(key, name) == 0)
			return value;
	}
	return NULL;
}

static const char *text_of(json_t *object, const char *name)
{
	const char *text = json_string_value(member(object, name));

	return text && *text ? text : NULL;
}

static bool set_password(struct login *login, const char *user, const char *password)
{
	CLEANUP(freep) char *pair = NULL;

	if (!user || !password)
		return true;
	pair = string_format("%s:%s", user, password);
	free(login->basic);
	login->basic = pair ? malloc(4 * div_round_up(strlen(pair), 3) + 1) : NULL;
	if (login->basic)
		EVP_EncodeBlock((uint8_t *)login->basic, (uint8_t *)pair, (int)strlen(pair));
	return login->basic;
}

static bool is_blank(const char *text, size_t len)
{
	while (len && strchr(" \t\r\n", text[len - 1]))
		len--;
	return len == 0;
}

int login_parse_config(const char *text, size_t len, const char *host, const char *repository,
		       struct login *login, struct layerfs_error *err)
{
	size_t entry_fit, helper_fit;
	json_error_t fault;
	json_auto_t *config = json_loadb(text, len, 0, &fault);
	json_t *entry = best_entry(member(config, "auths"), host, repository, &entry_fit);
	json_t *own_helper =
		best_entry(member(config, "credHelpers"), host, repository, &helper_fit);
	const char *helper = json_string_value(own_helper) ?: text_of(config, "credsStore");

	if (is_blank(text, len))
		return 0;
	/* Not jansson's text, which quotes the file. */
	if (!config)
		return error_set(err, -EINVAL, "line %d is not valid JSON", fault.line);
	if (!json_is_object(config))
		return error_set(err, -EINVAL, "it is not a JSON object");
	/* A helper wins, but not over an entry for a narrower namespace. */
	if (entry_fit > MAX(helper_fit, FIT_HOST))
		helper = NULL;
	if (!set_password(login, text_of(entry, "username"), text_of(entry, "password")) ||
	    !text_replace(&login->basic, text_of(entry, "auth")) ||
	    !text_replace(&login->identity_token, text_of(entry, "identitytoken")) ||
	    !text_replace(&login->registry_token, text_of(entry, "registrytoken")) ||
	    !text_replace(&login->helper, helper && *helper ? helper : NULL))
		return error_no_memory(err);
	if ((login->basic && !is_header_token(login->basic)) ||
	    (login->registry_token && !is_header_token(login->registry_token)))
		return error_set(
			err, -EINVAL,
			"the entry of %s holds a blank, a line break or a byte that is not ASCII",
			host);
	if (login->helper && strchr(login->helper, '/'))
		return error_set(err, -EINVAL, "the name of a credential helper holds a slash");
	return 0;
}

int login_parse_helper(const char *text, size_t len, struct login *login, struct layerfs_error *err)
{
	json_auto_t *answer = json_loadb(text, len, 0, NULL);
	const char *user = text_of(answer, "Username"), *secret = text_of(answer, "Secret");
	bool is_token = user && strcmp(user, "<token>") == 0;

	if (!answer)
		return error_set(err, -EKEYREJECTED, "its answer is not JSON");
	if (is_token ? text_replace(&login->identity_token, secret)
		     : set_password(login, user, secret))
		return 0;
	return error_no_memory(err);
}

static int ask_helper(struct renewal *renewal, const char *host, struct login *login,
		      struct layerfs_error *err)
{
	CLEANUP(freep) char *program = string_format("docker-credential-%s", login->helper);
	bool is_hub = strcmp(host_name(host, strlen(host)).text, "docker.io") == 0;
	CLEANUP(freep) char *answer = NULL;
	int ret;

	if (!program)
		return error_no_memory(err);
	ret = credential_helper_run(renewal, (char *[]){ program, "get", NULL },
				    is_hub ? DOCKER_HUB_KEY : host, &answer, err);
	if (ret < 0)
		return ret;
	ret = login_parse_helper(answer, strlen(answer), login, err);
	return ret < 0 ? error_context(err, ret, "%s", program) : 0;
}

int login_find(struct renewal *renewal, const char *host, const char *repository,
	       struct login *login, struct layerfs_error *err)
{
	CLEANUP(freep)
	char *path = user_file_path("DOCKER_CONFIG", "/config.json", ".docker/config.json");
	CLEANUP(freep) char *text = NULL;
	int ret = user_file_read(path, &text, err);

	if (ret < 0)
		return ret;
	ret = login_parse_config(text, strlen(text), host, repository, login, err);
	if (ret < 0)
		return error_context(err, ret, "%s", path);
	ret = login->helper ? ask_helper(renewal, host, login, err) : 0;
	if (ret != -EKEYREJECTED)
		return ret;
	if (!strstr(err->message, HELPER_HAS_NONE))
		renewal_warn(renewal, err->message);
	return text_replace(&login->problem, err->message) ? 0 : error_no_memory(err);
}
